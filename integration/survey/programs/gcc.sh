# gcc, compiling C++
# executables: cc1plus
g++ -O2 -c "$APPS/patterns.cc"
