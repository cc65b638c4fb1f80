# GNU ld and lld
# executables: x86_64-linux-gnu-ld.bfd lld
printf '#include <iostream>\nint main() { std::cout << 1.5; }\n' | g++ -x c++ -c -o main.o -
for _ in {1..10}; do
	g++ -static -fuse-ld=bfd main.o
	g++ -static -fuse-ld=lld main.o
done
