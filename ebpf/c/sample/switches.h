// What the reader of the ring and the programs tell each other outside it.
#pragma once
#include "base/state.h"

struct {
	ARRAY_FIELDS(MAP_ARRAY, struct switches, 1, MAP_MMAPABLE);
} switch_board SECTION(".maps");

// Null once sampling has stopped. Detaching a probe takes far longer than this does.
INLINE struct switches *running_switches(void)
{
	struct switches *switches = array_entry(&switch_board, 0);

	return switches && !READ_ONCE(switches->is_stopped) ? switches : 0;
}

// For a new program or unknown code, whose files must be opened soon. Says whether the reader must be woken.
INLINE int note_news(void)
{
	struct switches *switches = array_entry(&switch_board, 0);
	u64 before = switches ? READ_ONCE(switches->reader) : READER_HAS_NEWS;

	if (switches && before != READER_HAS_NEWS)
		switches->reader = READER_HAS_NEWS;
	return before == READER_DOZES;
}
