// Native code that calls back into .NET.
int relay_call(int (*callback)(void))
{
	return callback() + 1;
}
