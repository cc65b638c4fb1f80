// An agent that makes its JVM say that the name of a method is where its signature is.
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>

struct entry {
	const char *type, *field, *field_type;
	int32_t is_static;
	uint64_t offset;
	void *address;
};

extern struct entry *gHotSpotVMStructs;

static struct entry *find(const char *field)
{
	struct entry *entry = gHotSpotVMStructs;

	while (strcmp(entry->type, "ConstMethod") || strcmp(entry->field, field))
		entry++;
	return entry;
}

int Agent_OnLoad(void *vm, char *options, void *reserved)
{
	uint64_t *offset = &find("_name_index")->offset;

	if (mprotect((void *)((uintptr_t)offset & -4096), 4096, PROT_READ | PROT_WRITE))
		return 1;
	*offset = find("_signature_index")->offset;
	return 0;
}
