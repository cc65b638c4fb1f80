# Perl
# executables: perl
for _ in 1 2 3; do perl -MPod::Text -e 'Pod::Text->filter($_) for glob "$Config::Config{privlib}/*.pm"' -MConfig >/dev/null; done
