// Sends the memory that names script code, once for each key.
//
// Code may be freed, or its process gone, long before user space sees a sample. So each frame
// carries a key that is a hash of what identifies the code, and the first frame with a key is
// preceded by the memory that names it. A runtime's `describe` hook examines that memory.
//
// That key is cheap, and holds for one process: two workers of a server can create different code at
// one address. So a forked process exchanges it for a hash of all the content that names the code,
// which is the same in its siblings. The code is then described once, and not once for each worker.
#pragma once
#include "native/stack_copy.h"
#include "scripts/contract.h"

#define ALIAS_SLOTS 8192

// The kernel side adds keys. User space takes them out when it forgets their names.
struct {
	ARRAY_FIELDS(MAP_ARRAY, struct bucket, KNOWN_KEY_BUCKETS, MAP_MMAPABLE);
} known_keys SECTION(".maps");

// From a process's own key to the one that it shares, or from a lasting tag to a key.
struct alias {
	u64 shared;
	u64 check; // both keys, so that a slot which two CPUs write at once matches neither
};

struct {
	ARRAY_FIELDS(MAP_ARRAY, struct alias, ALIAS_SLOTS, 0);
} aliases SECTION(".maps");

INLINE struct bucket *bucket_of_key(u64 key)
{
	return array_entry(&known_keys, (key >> 32) % KNOWN_KEY_BUCKETS);
}

GLOBAL int is_known(u64 key)
{
	return has_key(bucket_of_key(key), key);
}

GLOBAL int make_known(u64 key)
{
	struct bucket *bucket = bucket_of_key(key);
	u64 victim = monotonic_time() >> 4;

	if (!bucket)
		return 0;
	for (int way = 0; way < DIRECTORY_WAYS; way++) {
		if (!READ_ONCE(bucket->entry[way])) {
			victim = way;
			break;
		}
	}
	OPAQUE(victim);
	bucket->entry[victim % DIRECTORY_WAYS] = key;
	return 0;
}

// Adds memory to the description, if one is being made. What is left out is read from the process.
INLINE int add_range(struct script_scratch *script, u64 address, u64 length)
{
	if (!script || script->examination != DESCRIBE || !length)
		return 0;

	u64 used = script->description.length;

	OPAQUE(used);

	struct range_header *header = masked(script->ranges, DESCRIPTION_BYTES, used);

	if (used >= DESCRIPTION_BYTES || copy_up_to(header + 1, MAX_RANGE_BYTES, length, address)) {
		script->needs_process = 1;
		return 0;
	}
	*header = (struct range_header){ address, length };
	script->description.length = used + sizeof *header + ((length + 7) & ~7);
	return 0;
}

GLOBAL int describe_range(u64 address, u64 length)
{
	return add_range(this_script(), address, length);
}

// Adds `length` bytes, which `text` has from word `first` on, to the hash.
INLINE void hash_text(struct script_scratch *script, u64 first, u64 length)
{
	u64 hash = combine(script->hash, length), words = length / sizeof(u64);

	for (u64 word = 0; word < HASHED_BYTES / sizeof(u64) && word < words; word++)
		hash = combine(hash, *(u64 *)masked((u8 *)script->text, HASHED_BYTES, (first + word) * sizeof(u64)));

	u64 rest = *(u64 *)masked((u8 *)script->text, HASHED_BYTES, (first + words) * sizeof(u64));

	script->hash = combine(hash, rest & ((1ULL << length % sizeof(u64) * 8) - 1));
}

// Adds memory to the description or to the hash.
GLOBAL int examine(u64 address, u64 length)
{
	struct script_scratch *script = this_script();

	if (!script)
		return 0;
	if (script->examination == DESCRIBE)
		return add_range(script, address, length);

	u64 limit = script->examination == HASH_ALL ? MAX_RANGE_BYTES : HASHED_BYTES, tail = length < limit ? length : limit;
	u64 hash = combine(script->hash, length), *words = (u64 *)script->ranges;

	script->is_unshared |= length - tail;
	address += length - tail;
	OPAQUE(tail);
	if (tail > MAX_RANGE_BYTES)
		return 0;
	words[tail / sizeof(u64)] = 0;
	script->is_unshared |= read_user(words, tail, address);
	for (u64 word = 0; word < MAX_RANGE_BYTES / sizeof(u64) && word * sizeof(u64) < tail; word++)
		hash = combine(hash, words[word]);
	script->hash = hash;
	return 0;
}

INLINE struct alias *alias_of(u64 own_key)
{
	return array_entry(&aliases, (own_key >> 32) % ALIAS_SLOTS);
}

INLINE void set_alias(u64 from, u64 key)
{
	struct alias *alias = alias_of(from);

	if (alias)
		*alias = (struct alias){ key, key ^ from };
}

// Says whether this stands for a key whose code has been described, and leaves that key in `last_key`.
// A runtime that can prove by a tag that code is the same as in an earlier sample need then read no more of it.
GLOBAL int recall_key(u64 from)
{
	struct script_scratch *script = this_script();
	struct alias *alias = alias_of(from);

	if (!script || !alias)
		return 0;

	u64 key = READ_ONCE(alias->shared);

	if ((READ_ONCE(alias->check) ^ key) != from || !has_key(bucket_of_key(key), key))
		return 0;
	script->last_key = key;
	return 1;
}

// The caller must then examine the code's memory, and call `share_key`.
INLINE void begin_sharing(struct script_scratch *script)
{
	script->examination = HASH_ALL;
	script->hash = script->is_unshared = 0;
}

GLOBAL u64 share_key(u64 own_key)
{
	struct script_scratch *script = this_script();
	struct scratch *state = this_cpu();

	if (!script || !state)
		return own_key;

	u64 key = script->is_unshared ? own_key : mix(script->hash ^ state->header.family_key) | 1;

	script->examination = HASH_ENDS;
	set_alias(own_key, key);
	return key;
}

// Says whether the caller must now examine the code's memory, and then call `send_description`.
INLINE int begin_description(struct script_scratch *script, u64 key)
{
	if (key == script->last_key || is_known(key))
		return 0;
	script->description = (struct description_header){ .kind = RECORD_DESCRIPTION, .key = key };
	script->needs_process = 0;
	script->examination = DESCRIBE;
	return 1;
}

GLOBAL int send_description(void)
{
	struct script_scratch *script = this_script();
	struct scratch *state = this_cpu();

	if (!script || !state)
		return 0;

	u64 bytes = sizeof script->description + script->description.length;

	script->examination = HASH_ENDS;
	state->is_urgent |= script->needs_process;
	refill_allowance(state);
	// What spares every sibling a description may take the part of the ring that is kept for samples.
	if (state->is_forked && script->may_share && state->copy_allowance >= (s64)bytes)
		state->copy_allowance -= bytes;
	else if (!spend_allowance(state, bytes))
		return 0;
	OPAQUE(bytes);
	if (bytes <= sizeof script->description + sizeof script->ranges &&
	    !ring_output(&ring, &script->description, bytes, RING_NO_WAKEUP))
		make_known(script->description.key);
	return 0;
}

// Adds the frame that was yielded, under the key that it has been given.
INLINE void commit_frame(struct script_scratch *script, u64 key)
{
	script->stack_address = script->yielded.stack_address;
	add_script_frame(script, key, script->yielded.position, script->yielded.flags);
	if (script->memo_tag)
		*memo_for(script, script->memo_tag) = (struct memo){ script->memo_tag, key };
	if (script->lasting_tag)
		set_alias(script->lasting_tag, key);
	script->yielded.key = script->may_share = script->memo_tag = script->lasting_tag = 0;
}
