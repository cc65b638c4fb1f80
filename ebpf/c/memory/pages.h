// `resident`: samples pages as the kernel hands them out, and forgets them as it takes them back.
// So it need not know which call has mapped, moved or released them.
#pragma once
#include "memory/live.h"
#include "memory/victims.h"

#define GFP_HIGHMEM 0x2
#define GFP_MOVABLE 0x8
#define GFP_WRITE 0x1000
#define GFP_NORETRY 0x10000
#define GFP_NOMEMALLOC 0x80000
#define GFP_THISNODE 0x200000

// The largest allocation, over the shortest stratum.
#define MAX_STRATA 512
#define MAPPING_IS_ANONYMOUS 1
// A new page may wait in a batch of the kernel's, which then frees it on behalf of any task.
#define SETTLED_NANOS 1000000000

#define PAGE_STRUCT_BYTES __builtin_preserve_type_info(*(struct page *)0, 1)

// Consecutive for consecutive pages.
INLINE u64 number_of(u64 page)
{
	return PAGE_STRUCT_BYTES == 64 ? page >> 6 : page / PAGE_STRUCT_BYTES;
}

// Which of the `count` pages from `first` is its stratum's sample. `count` or more if none is.
INLINE u64 sampled_in(u64 stratum, u64 first)
{
	u64 shift = settings.page_stratum_shift;

	return (stratum << shift | stratum * 0x9e3779b97f4a7c15 >> (64 - shift)) - first;
}

// This runs for every page on the host.
INLINE int has_sample(u64 page, u64 count)
{
	u64 shift = settings.page_stratum_shift, first = number_of(page);

	return sampled_in(first >> shift, first) < count ||
	       (count > 1 && (count >> shift || sampled_in((first + count - 1) >> shift, first) < count));
}

#define FOR_EACH_SAMPLED(page, head, count)                                                        \
	for (u64 step_ = 0, page; step_ <= MAX_STRATA && (page = sampled_page(head, count, step_)) != -1; step_++) \
		if (page)

// That of the stratum after so many others. 0 if it has none among these pages, and -1 beyond them.
GLOBAL u64 sampled_page(u64 head, u64 count, u64 step)
{
	u64 shift = settings.page_stratum_shift, first = number_of(head), stratum = (first >> shift) + step;
	u64 index = sampled_in(stratum, first);

	if (stratum << shift >= first + count)
		return -1;
	return index < count ? head + index * PAGE_STRUCT_BYTES : 0;
}

// Where it was first mapped, or 0 if it is not anonymous memory. A huge page may have been split since.
GLOBAL u64 anonymous_address(u64 page, u64 head)
{
	// The second word marks all but the first of a huge page's.
	u64 own = KERNEL(((u64 *)page)[1]) & 1 ? head : page, mapping_and_index[2];

	read_kernel(mapping_and_index, sizeof mapping_and_index, (void *)own + FIELD_OFFSET(struct page, mapping));
	if (!(mapping_and_index[0] & MAPPING_IS_ANONYMOUS))
		return 0;
	return (mapping_and_index[1] + (page - own) / PAGE_STRUCT_BYTES) * settings.page_bytes;
}

// Rules out most of the page cache, and the pages that others are moved to. The rest shows later.
INLINE int may_become_anonymous(u32 flags, u64 count)
{
	return (flags & (GFP_HIGHMEM | GFP_MOVABLE | GFP_WRITE)) == (GFP_HIGHMEM | GFP_MOVABLE) &&
	       (flags & (GFP_NORETRY | GFP_NOMEMALLOC)) != GFP_NORETRY && (count > 1 || !(flags & GFP_THISNODE));
}

// Returns what the sample of these pages is to stand for, or 0.
GLOBAL u64 weigh_pages(u64 head, u64 count, u32 flags)
{
	u64 unit = event_settings(settings.resident_event)->unit, bytes = count * settings.page_bytes;
	struct mm_struct *mm = KERNEL(current_task()->mm);

	FOR_EACH_SAMPLED(page, head, count)
		make_way(page, 0);
	// Exec fills a stack before there is a program.
	if (!may_become_anonymous(flags, count) || !KERNEL(mm->start_code))
		return 0;
	return limit_bytes(settings.resident_event, bytes > unit ? bytes : unit);
}

GLOBAL int remember_pages(u64 head, u64 count, u64 time, u64 weight)
{
	weight /= count >> settings.page_stratum_shift ?: 1;
	FOR_EACH_SAMPLED(page, head, count)
		remember(page, 0, time, weight, head);
	return 0;
}

SECTION("raw_tracepoint/mm_page_alloc") int on_page_alloc(u64 *arguments)
{
	u64 head = arguments[0], count = 1 << (u8)arguments[1];

	if (!has_sample(head, count) || !head)
		return 0;

	u64 weight = weigh_pages(head, count, arguments[2]);
	u64 time = weight ? sample_level(arguments, settings.resident_event, weight, 0) : 0;

	if (time)
		remember_pages(head, count, time, weight);
	return 0;
}

// Otherwise it is compaction, a move to another node or into a huge page, or swapping. A page that
// its owner has copied after a fork is released by a descendant, as a rule when that exits or calls exec.
INLINE int is_released(struct live_entry *entry)
{
	struct task_struct *task = current_task(), *parent = KERNEL(task->real_parent);
	u32 flags = KERNEL(task->flags);

	if (flags & (PF_MEMALLOC | PF_KTHREAD))
		return 0;
	if (flags & PF_EXITING || KERNEL_BIT(task, in_execve))
		return 1;
	return ((u64)KERNEL(task->group_leader) == entry->leader || (u64)KERNEL(parent->group_leader) == entry->leader) &&
	       IN_SYSTEM_CALL(user_registers(task, 0));
}

GLOBAL int release_page(u64 page)
{
	struct live_key key = { page };
	struct live_entry *entry = map_lookup(&live, &key);

	if (!entry || entry->state != LIVE_IN_USE || !running_switches())
		return 0;

	u64 address = anonymous_address(page, entry->object), now = monotonic_time();
	enum fate fate = fate_of(entry);

	if (address && (is_killed_for_memory((void *)entry->leader) || (settings.keeps_ended && fate == FATE_EXITED))) {
		entry->detail = now;
		entry->state = LIVE_RELEASED_AT_END;
	} else if (address && fate == FATE_RUNNING && now - entry->time > SETTLED_NANOS && !is_released(entry)) {
		entry->detail = address;
		entry->state = LIVE_MOVED;
	}
	// At once, since a reading would miss an entry that makes way while it goes on.
	return make_way(page, 0);
}

SECTION("raw_tracepoint/mm_page_free") int on_page_free(u64 *arguments)
{
	u64 head = arguments[0], count = 1 << (u8)arguments[1];

	if (has_sample(head, count)) {
		FOR_EACH_SAMPLED(page, head, count)
			release_page(page);
	}
	return 0;
}
