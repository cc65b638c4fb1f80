# With this file required, Ruby waits for the test before it runs its program.

$stdout.syswrite("ready\n")
$stdin.gets
