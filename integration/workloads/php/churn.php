<?php
// Spends its time entering and leaving code. Each function's name is that of its caller and one more letter.

require __DIR__ . '/oracle.php';

function a() { array_map('ab', range(1, 50)); }
function ab($item) { return abc($item) + abd($item); }
function abc($item) { return $item + 1; }
function abd($item) { return strlen(trim("$item ")); }

function b() { foreach (bc() as $_); }
function bc() { yield from bcd(); }
function bcd() { yield from bcde(); yield from [1, 2, 3]; }
function bcde() { for ($turn = 0; $turn < 20; $turn++) yield $turn; }

function c() { for ($turn = 0; $turn < 10; $turn++) try { cd(); } catch (Exception $_) {} }
function cd() { array_map('cde', [1]); }
function cde() { throw new Exception(); }

class Guard { function __destruct() { def(); } }
function d() { array_map('de', range(1, 30)); }
function de() { $guard = new Guard(); }
function def() { return range(1, 3); }

function e() { eval('ef();'); }
function ef() { return range(1, 3); }

function f() { for (($fiber = new Fiber('fg'))->start(); !$fiber->isTerminated(); $fiber->resume()); }
function fg() { for ($turn = 0; $turn < 50; $turn++) Fiber::suspend(); }

foreach (PHP_VERSION_ID < 80100 ? ['a', 'b', 'c', 'd', 'e'] : ['a', 'b', 'c', 'd', 'e', 'f'] as $work) {
    spin(0, 200, function () use ($work) { for ($turn = 0; $turn < 20; $turn++) $work(); });
}
