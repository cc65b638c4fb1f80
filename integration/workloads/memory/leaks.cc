// The container is static, so its destructor frees the leak before the process is gone.
#include <memory>
#include <vector>

static std::vector<std::unique_ptr<char[]>> cache;
static char *volatile seen;

__attribute__((noinline)) void leak()
{
	for (long done = 0; done < 200000000; done += 4000)
		cache.push_back(std::make_unique<char[]>(4000));
}

__attribute__((noinline)) void churn()
{
	for (long done = 0; done < 2000000000; done += 25000) {
		seen = new char[25000];
		delete[] seen;
	}
}

int main()
{
	leak();
	churn();
}
