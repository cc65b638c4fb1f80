<?php
// Burns CPU under a stack that it prints first, as PHP itself sees it.

function report()
{
    // Each call has the name of its callee, and the place in its caller unless that is an internal function.
    $calls = array_reverse(debug_backtrace(DEBUG_BACKTRACE_IGNORE_ARGS));
    $name = isset($calls[0]['file']) ? '{main}' : null;
    $line = 'stack';
    foreach ($calls as $call) {
        if (isset($call['file'])) {
            $place = "{$call['file']}\t{$call['line']}";
        }
        $line .= $name ? "\t$name\t$place" : '';
        $name = (isset($call['class']) ? explode("\0", $call['class'])[0] . '::' : '') . $call['function'];
    }
    echo "$line\n";
}

function count_up()
{
    for ($turn = 0, $sum = 0; $turn < 20000; $turn++) {
        $sum ^= $turn;
    }
    return $sum;
}

function milliseconds_used()
{
    $usage = getrusage();
    return ($usage['ru_utime.tv_sec'] + $usage['ru_stime.tv_sec']) * 1000 + ($usage['ru_utime.tv_usec'] + $usage['ru_stime.tv_usec']) / 1000;
}

function spin($_, $milliseconds, $work)
{
    $deadline = milliseconds_used() + $milliseconds;
    while (milliseconds_used() < $deadline) {
        $work ? $work() : count_up();
    }
}

function probe($work = null, $milliseconds = null)
{
    spin(report(), $milliseconds ?? (int) (getenv('PROBE_MILLISECONDS') ?: 80), $work);
    return 0;
}
