// What the walks of all interpreters share: the recipe, the frames, and the naming of code.
//
// Code may be freed, or its process gone, long before user space sees a sample. So each frame
// carries a key that is a hash of what identifies the code, and the first frame with a key is
// preceded by the memory that names it. One function of each language visits that memory, once to
// hash it and, if the key is new, once more to send it.
//
// That key is cheap, and holds for one process: two workers of a server can create different code at
// one address. So a forked process exchanges it for a hash of all the content that names the code,
// which is the same in its siblings. The code is then described once, and not once for each worker.
#pragma once
#include "miss.h"

#define FRAME_COPY_BYTES 128
#define OBJECT_COPY_BYTES 256
#define HASHED_BYTES 256

#define MEMO_BITS 6
#define ALIAS_SLOTS 4096

// What has been worked out for other frames of this sample. The thread stands still, so it holds.
struct memo {
	u64 tag;
	u64 value;
};

// What a visit to the memory that names code does with it.
enum visit { HASH_ENDS, HASH_ALL, DESCRIBE };

struct script_scratch {
	struct recipe recipe;
	u64 cursor;     // the frame to read next
	u64 end;        // where the frames end
	u64 hash;
	u64 visit;
	u64 is_forked;
	u64 is_unshared; // the hash does not cover all that names the code
	u64 needs_reader; // something must be read from the live process, and soon
	// What the frame before found, which holds for this one if the addresses are the same.
	u64 last_code, last_identity, last_type, last_file, last_file_hash, last_key;
	// Python: the eval loop's innermost record on the native stack, and what must follow that call's frames.
	u64 record, outer_record, outer_frame, is_at_entry;
	u64 thread, leaf_frame; // the second only until its caller has been sought
	// Ruby: the VM, and the frame at hand.
	u64 vm, iseq, method, class_name, method_name, name_flags;
	struct memo memos[1 << MEMO_BITS];
	struct window frames_window, values_window;
	// Each is padded for a word at any masked offset.
	u8 frame[FRAME_COPY_BYTES + 8];
	u8 object[OBJECT_COPY_BYTES + 8];
	u64 text[HASHED_BYTES / sizeof(u64) + 1];
	struct description_header description;
	u8 excerpts[DESCRIPTION_BYTES + sizeof(struct excerpt_header) + EXCERPT_BYTES];
	struct script_header header;
	struct script_frame frames[MAX_SCRIPT_FRAMES];
};

struct {
	ARRAY_FIELDS(MAP_PERCPU_ARRAY, struct script_scratch, SCRATCH_LEVELS, 0);
} script_scratch SECTION(".maps");

// The kernel side adds keys. User space takes them out when it forgets their names.
struct {
	ARRAY_FIELDS(MAP_ARRAY, struct bucket, KNOWN_KEY_BUCKETS, MAP_MMAPABLE);
} known_keys SECTION(".maps");

// From a process's own key to the one that it shares.
struct alias {
	u64 shared;
	u64 check; // both keys, so that a slot which two CPUs write at once matches neither
};

struct {
	ARRAY_FIELDS(MAP_ARRAY, struct alias, ALIAS_SLOTS, 0);
} aliases SECTION(".maps");

INLINE struct script_scratch *this_script(void)
{
	return array_entry(&script_scratch, scratch_level());
}

INLINE void *masked(u8 *bytes, u64 size, u64 offset)
{
	OPAQUE(offset);
	return bytes + (offset & (size - 1));
}

#define COPIED(type, copy, offset) (*(type *)masked(copy, sizeof(copy) - 8, offset))

// Returns 0 on success.
INLINE long copy_up_to(void *to, u64 limit, u64 bytes, u64 address)
{
	OPAQUE(bytes);
	return bytes > limit ? -1 : read_user(to, bytes, address);
}

// 0 if it cannot be read.
INLINE u64 user_word(u64 address)
{
	u64 word;

	read_user(&word, sizeof word, address);
	return word;
}

INLINE u64 combine(u64 hash, u64 value)
{
	hash = (hash ^ value) * 0x9e3779b97f4a7c15;
	return hash ^ hash >> 29;
}

// `combine` takes a hash. Given two addresses it would see only their difference, which others share.
INLINE u64 hash_pair(u64 first, u64 second)
{
	return combine(combine(0, first), second);
}

INLINE u64 memo_tag(struct script_scratch *script, u64 subject)
{
	return hash_pair(script->header.time, subject) | 1;
}

INLINE struct memo *memo_for(struct script_scratch *script, u64 tag)
{
	u64 index = tag >> (64 - MEMO_BITS);

	OPAQUE(index);
	return &script->memos[index % (1 << MEMO_BITS)];
}

GLOBAL int is_known(u64 key)
{
	return has_key(array_entry(&known_keys, (key >> 32) % KNOWN_KEY_BUCKETS), key);
}

GLOBAL int make_known(u64 key)
{
	struct bucket *bucket = array_entry(&known_keys, (key >> 32) % KNOWN_KEY_BUCKETS);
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
INLINE int add_excerpt(struct script_scratch *script, u64 address, u64 length)
{
	if (!script || script->visit != DESCRIBE || !length)
		return 0;

	u64 used = script->description.length;

	OPAQUE(used);

	struct excerpt_header *header = masked(script->excerpts, DESCRIPTION_BYTES, used);

	if (used >= DESCRIPTION_BYTES || copy_up_to(header + 1, EXCERPT_BYTES, length, address)) {
		script->needs_reader = 1;
		return 0;
	}
	*header = (struct excerpt_header){ address, length };
	script->description.length = used + sizeof *header + ((length + 7) & ~7);
	return 0;
}

GLOBAL int excerpt(u64 address, u64 length)
{
	return add_excerpt(this_script(), address, length);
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
	if (script->visit == DESCRIBE)
		return add_excerpt(script, address, length);

	u64 limit = script->visit == HASH_ALL ? EXCERPT_BYTES : HASHED_BYTES, tail = length < limit ? length : limit;
	u64 hash = combine(script->hash, length), *words = (u64 *)script->excerpts;

	script->is_unshared |= length - tail;
	address += length - tail;
	OPAQUE(tail);
	if (tail > EXCERPT_BYTES)
		return 0;
	words[tail / sizeof(u64)] = 0;
	script->is_unshared |= read_user(words, tail, address);
	for (u64 word = 0; word < EXCERPT_BYTES / sizeof(u64) && word * sizeof(u64) < tail; word++)
		hash = combine(hash, words[word]);
	script->hash = hash;
	return 0;
}

INLINE u64 code_key(struct scratch *state, u64 identity)
{
	return mix(identity ^ state->header.process_key) | 1;
}

INLINE struct alias *alias_of(u64 own_key)
{
	return array_entry(&aliases, (own_key >> 32) % ALIAS_SLOTS);
}

// Says whether the key has an alias whose code has been described, and leaves that in `last_key`.
// Otherwise the caller must visit the code's memory, and then call `share_key`.
GLOBAL int find_alias(u64 own_key)
{
	struct script_scratch *script = this_script();
	struct alias *alias = alias_of(own_key);

	if (!script || !alias)
		return 0;

	u64 shared = READ_ONCE(alias->shared);

	if ((READ_ONCE(alias->check) ^ shared) == own_key && is_known(shared)) {
		script->last_key = shared;
		return 1;
	}
	script->visit = HASH_ALL;
	script->hash = script->is_unshared = 0;
	return 0;
}

GLOBAL u64 share_key(u64 own_key)
{
	struct script_scratch *script = this_script();
	struct scratch *state = this_cpu();
	struct alias *alias = alias_of(own_key);

	if (!script || !state || !alias)
		return own_key;

	u64 key = script->is_unshared ? own_key : mix(script->hash ^ state->header.lineage_key) | 1;

	script->visit = HASH_ENDS;
	*alias = (struct alias){ key, key ^ own_key };
	return key;
}

// Says whether the caller must now visit the code's memory, and then call `send_description`.
INLINE int begin_description(struct script_scratch *script, u64 key, u64 code, u64 owner)
{
	if (key == script->last_key || is_known(key))
		return 0;
	script->description = (struct description_header){ .kind = RECORD_DESCRIPTION, .key = key, .code = code, .owner = owner };
	script->visit = DESCRIBE;
	return 1;
}

GLOBAL int send_description(void)
{
	struct script_scratch *script = this_script();
	struct scratch *state = this_cpu();

	if (!script || !state)
		return 0;

	u64 bytes = sizeof script->description + script->description.length;

	script->visit = HASH_ENDS;
	refill_allowance(state);
	// What spares every sibling a description may take the part of the ring that is kept for samples.
	if (script->is_forked && state->copy_allowance >= (s64)bytes)
		state->copy_allowance -= bytes;
	else if (!spend_allowance(state, bytes))
		return 0;
	OPAQUE(bytes);
	if (bytes <= sizeof script->description + sizeof script->excerpts &&
	    !ring_output(&ring, &script->description, bytes, RING_NO_WAKEUP))
		make_known(script->description.key);
	return 0;
}

INLINE struct script_frame *script_frame_at(struct script_scratch *script, u64 index)
{
	OPAQUE(index);
	return &script->frames[index % MAX_SCRIPT_FRAMES];
}

// The walk takes no more steps than there is room for frames.
INLINE void add_script_frame(struct script_scratch *script, u64 key, u32 position, u32 flags)
{
	*script_frame_at(script, script->header.count++) = (struct script_frame){ key, position, flags };
	script->last_key = key;
}

INLINE void begin_script_stack(struct script_scratch *script, struct sample_header *sample)
{
	script->header = (struct script_header){ .kind = RECORD_SCRIPT_STACK, .cpu = sample->cpu, .time = sample->time };
	script->last_code = script->last_type = script->last_file = script->last_key = script->needs_reader = 0;
	close_window(&script->frames_window);
	close_window(&script->values_window);
}

INLINE void send_script_stack(struct script_scratch *script, struct sample_header *sample, u32 outcome)
{
	u64 bytes = sizeof script->header + (u64)script->header.count * sizeof(struct script_frame);

	sample->script_outcome = outcome;
	if (!script->header.count)
		return;
	OPAQUE(bytes);
	if (bytes > sizeof script->header + sizeof script->frames || ring_output(&ring, &script->header, bytes, RING_NO_WAKEUP))
		sample->script_outcome = SCRIPT_UNREADABLE;
}
