// Gives user space entries of the table, with what only the kernel knows of each.
#pragma once
#include "memory/pages.h"

// User space fills in the keys.
struct {
	ARRAY_FIELDS(MAP_ARRAY, struct live_record, 1, MAP_MMAPABLE);
} live_records SECTION(".maps");

GLOBAL int complete_record(u32 index)
{
	struct live_record *record = array_entry(&live_records, index);
	struct live_entry *entry = record ? map_lookup(&live, &record->key) : 0;

	if (!entry)
		return 0;

	// This comes first, since the page may be released meanwhile.
	u64 is_anonymous = record->key.program || anonymous_address(record->key.address, entry->object);

	record->entry = *entry;
	record->fate = fate_of(&record->entry);
	if (record->entry.state == LIVE_IN_USE && !is_anonymous)
		record->entry.state = LIVE_NOT_ANONYMOUS;
	return 0;
}

// Never attached. The agent runs it with the count of records.
SECTION("raw_tracepoint/none") int complete_records(u64 *arguments)
{
	for (u32 index = 0; index < LIVE_RECORDS_AT_ONCE && index < arguments[0]; index++)
		complete_record(index);
	return 0;
}
