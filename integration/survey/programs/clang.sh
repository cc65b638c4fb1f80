# clang, compiling C++
# executables: clang
clang++ -O2 -c "$APPS/patterns.cc"
