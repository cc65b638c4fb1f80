// A program that has Python inside. With -DLIBRARY="..." it loads that only when it needs it.
#include <dlfcn.h>
#include <pthread.h>

int Py_BytesMain(int count, char **words);

int main(int count, char **words)
{
	// Python's key is then beyond those that glibc keeps in the thread's own record.
	for (int taken = 0; taken < 40; taken++) {
		pthread_key_t key;

		pthread_key_create(&key, 0);
	}
#ifdef LIBRARY
	int (*Py_BytesMain)(int, char **) = dlsym(dlopen(LIBRARY, RTLD_NOW | RTLD_GLOBAL), "Py_BytesMain");
#endif
	return Py_BytesMain(count, words);
}
