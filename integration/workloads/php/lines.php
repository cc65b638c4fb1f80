<?php
// Two loops that call nothing, so the VM never saves its place in them. The second has three times the turns.

require __DIR__ . '/oracle.php';

function loops()
{
    for ($turn = 0; $turn < 100000; $turn++);
    for ($turn = 0; $turn < 300000; $turn++);
}

probe('loops', 1000);
