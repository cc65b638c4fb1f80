module search

go 1.26
