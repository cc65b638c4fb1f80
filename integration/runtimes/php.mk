# What the tests, the fixtures and the survey of PHP need.
