// For WebAssembly: total > discount > JavaScript, and total > price.
__attribute__((import_name("ask"))) int ask(int item);

static volatile unsigned sink;

__attribute__((noinline)) void price(int item)
{
	for (int round = 0; round < 20000; round++)
		sink += round ^ item;
}

__attribute__((noinline)) int discount(int item)
{
	return ask(item) + 1;
}

__attribute__((export_name("total"))) int total(int items)
{
	int sum = 0;

	for (int item = 0; item < items; item++) {
		price(item);
		sum += discount(item);
	}
	return sum;
}
