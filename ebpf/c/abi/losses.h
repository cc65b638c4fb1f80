// The part of abi.h that is about what could not become a sample.
#pragma once

enum loss_reason { LOSS_RING_FULL, LOSS_COLLISION, LOSS_THROTTLED, LOSS_REASONS };

#define MAX_LOSSES 512

struct loss_key {
	struct generation generation;
	u32 pid;
	u16 event;
	u16 reason;
};

struct loss {
	u64 value; // the sum so far
	u64 time;  // of the latest
	u64 cgroup_key;
	u64 flags;
	u8 name[16];
};

struct loss_board {
	u64 changes;
	// The sums that found no room under their process, by event and then by reason.
	u64 of_nobody[MAX_EVENTS * LOSS_REASONS];
};
