// A little of all that is read from a file: calls through stubs, an inlined function, a probe, a thread's
// variable, a frame that is realigned, and code that no table describes.
extern int imported(volatile void *);
__thread int in_thread;

__asm__(".section .note.stapsdt, \"\", \"note\"\n.balign 4\n.long 8, 2f - 1f, 3\n.asciz \"stapsdt\"\n"
	"1: .quad bare, 0, 0\n.asciz \"shop\", \"order\", \"8@%rdi -4@8(%rbp)\"\n2: .balign 4\n"
	".text\nbare: .byte 0x55, 0x48, 0x89, 0xe5, 0x48, 0x83, 0xec, 0x10, 0x75, 0x02, 0xc9, 0xc3, 0xeb, 0xfc\n");

static inline int inlined(int number)
{
	return imported(&number) + in_thread;
}

int _ZN4shop5totalEi(int count)
{
	_Alignas(64) volatile char aligned[64];
	volatile char sized[count];

	return inlined(count) + imported(aligned) + imported(sized);
}
