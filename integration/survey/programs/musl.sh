# A program on musl
# executables: work
musl-gcc -O2 -o work "$APPS/../../workloads/libc_work.c"
./work 2
