// A C++ method template with an inlined callee.
#include <cstdlib>
#undef _GNU_SOURCE
#include "burn.h"

namespace shop {
template <typename Count> struct Cart {
	KEEP void total(Count milliseconds) const
	{
		burn(milliseconds); // the line that the tests look for
	}
};
} // namespace shop

int main(int, char **arguments)
{
	shop::Cart<long>().total(std::atol(arguments[1]));
	return 0;
}
