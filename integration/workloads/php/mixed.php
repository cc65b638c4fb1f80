<?php
// Calls back and forth between PHP and C. The argument says what the innermost callback does.

require __DIR__ . '/oracle.php';

function in_kernel()
{
    random_bytes(1 << 16);
}

function in_sleep()
{
    usleep(2000);
}

function in_allocator()
{
    str_repeat('x', 1 << 20);
}

function for_ever()
{
    echo "ready\n";
    fgets(STDIN);
    exit;
}

function compare($one, $other)
{
    return array_map(fn ($work) => probe($work, (int) $_SERVER['argv'][2]), [$_SERVER['argv'][1]])[0];
}

$items = [2, 1];
usort($items, 'compare');
