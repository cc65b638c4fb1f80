// A thread for each kind of wait. Each function is named after what it waits for.
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <stdio.h>
#include <sys/epoll.h>
#include <sys/file.h>
#include <sys/wait.h>
#include <unistd.h>

#define KEEP __attribute__((noinline, noclone, no_icf))
// Threads wake now and then if there is an argument, so that the kernel side takes their samples.
#define WAITER(name, call)                                                                         \
	KEEP void *name(void *unused)                                                              \
	{                                                                                          \
		for (;;)                                                                           \
			sink += (call);                                                            \
	}

static volatile long sink;
static int timeout = -1, events, pipe_ends[2];
static char byte;
static pthread_t sleeper;
static pthread_mutex_t held = PTHREAD_MUTEX_INITIALIZER, guard = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t never = PTHREAD_COND_INITIALIZER;

static int listener(void)
{
	int own = socket(AF_INET, SOCK_STREAM, 0);
	struct sockaddr_in address = { AF_INET, .sin_addr = { htonl(INADDR_LOOPBACK) } };

	return bind(own, (void *)&address, sizeof address) || listen(own, 8) ? -1 : own;
}

static int client(void)
{
	int own = socket(AF_INET, SOCK_STREAM, 0);
	struct sockaddr_in address;
	struct timeval limit = { .tv_usec = timeout > 0 ? timeout * 1000 : 0 };

	getsockname(listener(), (void *)&address, &(socklen_t){ sizeof address });
	setsockopt(own, SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof limit);
	return connect(own, (void *)&address, sizeof address) ? -1 : own;
}

static int poll_for(int file)
{
	return poll(&(struct pollfd){ file, POLLIN }, 1, timeout);
}

static int select_for(int file)
{
	fd_set files = {};

	FD_SET(file, &files);
	return select(file + 1, &files, 0, 0, timeout > 0 ? &(struct timeval){ .tv_usec = timeout * 1000 } : 0);
}

static int write_through(void)
{
	static char block[1 << 20];
	int file = open("written", O_WRONLY | O_CREAT, 0600);

	return write(file, block, sizeof block) + fsync(file) + close(file) + usleep(20000);
}

KEEP int take_job(void)
{
	pthread_mutex_lock(&guard);
	return pthread_cond_wait(&never, &guard) + pthread_mutex_unlock(&guard);
}

KEEP int borrow_connection(void)
{
	return take_job() + sink;
}

static int lock_twice(void)
{
	return flock(open("locked", O_RDONLY | O_CREAT, 0600), LOCK_EX);
}

static int connected, listening;

WAITER(lock_mutex, pthread_mutex_lock(&held))
WAITER(lock_file, lock_twice())
WAITER(lock_in_a_pool, borrow_connection())
WAITER(network_read, read(connected, &byte, 1))
WAITER(network_poll, poll_for(connected))
WAITER(network_select, select_for(connected))
WAITER(timer_sleep, usleep(timeout > 0 ? timeout * 1000 : 600000000))
WAITER(timer_poll, poll(0, 0, timeout > 0 ? timeout : 600000))
WAITER(child_process, wait(0))
WAITER(child_thread, pthread_join(sleeper, 0))
WAITER(idle_accept, accept(listening, 0, 0))
WAITER(idle_poll, poll_for(listening))
WAITER(idle_epoll, epoll_wait(events, &(struct epoll_event){}, 1, timeout))
WAITER(idle_queue, take_job())
WAITER(other_pipe, read(pipe_ends[0], &byte, 1))
WAITER(disk_sync, write_through())

int main(int count, char **arguments)
{
	void *(*const waiters[])(void *) = {
		lock_mutex,  lock_file,  lock_in_a_pool, network_read, network_poll, network_select, timer_poll, child_process,
		child_thread, idle_accept, idle_poll,      idle_epoll,   idle_queue,   other_pipe,     disk_sync,
	};
	pthread_t thread;

	timeout = count > 1 ? 50 : -1;
	connected = client(), listening = listener(), events = epoll_create1(0);
	if (connected < 0 || pipe(pipe_ends))
		return 1;
	if (!fork())
		return pause();
	pthread_mutex_lock(&held);
	pthread_create(&sleeper, 0, timer_sleep, 0);
	for (unsigned index = 0; index < sizeof waiters / sizeof *waiters; index++)
		pthread_create(&thread, 0, waiters[index], 0);
	usleep(50000);
	puts("ready");
	fflush(stdout);
	return pause();
}
