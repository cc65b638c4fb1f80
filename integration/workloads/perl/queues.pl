# One thread waits for work, another for a semaphore, and the first for them.
use threads;
use Thread::Queue;
use Thread::Semaphore;

my ($jobs, $turn) = (Thread::Queue->new, Thread::Semaphore->new(0));
sub work { $jobs->dequeue }
sub take_turn { $turn->down }

my @threads = map { threads->create($_) } \&work, \&take_turn;
syswrite STDOUT, "ready\n";
$_->join for @threads;
