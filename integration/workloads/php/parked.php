<?php
// Stays under one stack for ever.

namespace Shop;

require __DIR__ . '/oracle.php';

class Cart
{
    public function größe()
    {
        foreach (outer() as $_);
    }
}

function outer()
{
    yield from inner();
}

function inner()
{
    yield array_map(fn () => eval('probe(null, 1e9);'), [1]);
}

echo "stacks\t1\n";
$work = [new Cart(), 'größe'];
($argv[1] ?? '') === 'fiber' ? (new \Fiber($work))->start() : $work();
