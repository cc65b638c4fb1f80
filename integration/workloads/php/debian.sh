#!/bin/sh
# As bin/php or bin/php-fpm of a folder into which Debian's packages are unpacked, runs that program.
root=${0%/bin/*}
libraries=$root/usr/lib/x86_64-linux-gnu
set -- "$root"/usr/*bin/"${0##*/}"?.? -d extension_dir="$(echo "$root"/usr/lib/php/2*)" "$@"
# A later release brings its own C library.
[ ! -e "$libraries/libc.so.6" ] || exec "$libraries/ld-linux-x86-64.so.2" --library-path "$libraries" "$@"
LD_LIBRARY_PATH=$libraries${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH} exec "$@"
