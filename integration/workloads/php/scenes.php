<?php
// Every way in which PHP runs code.

namespace Shop;

require __DIR__ . '/oracle.php';

trait Pricing
{
    public function discount()
    {
        probe();
    }
}

class Basket
{
    public function price()
    {
        return array_map(function ($item) {
            return probe();
        }, [1]);
    }
}

class Cart extends Basket
{
    use Pricing {
        discount as rebate;
    }

    public function __construct()
    {
        probe();
    }

    public static function größe()
    {
        $items = [2, 1];
        usort($items, fn ($one, $other) => probe());
    }

    public function __call($name, $arguments)
    {
        probe();
    }

    public function __get($name)
    {
        probe();
    }
}

class Receipt
{
    public function __destruct()
    {
        probe();
    }
}

function innermost()
{
    yield probe();
    yield probe();
}

function middle()
{
    yield from innermost();
}

function outermost()
{
    yield from middle();
    probe();
}

function fail()
{
    $kept = [new Receipt(), throw_one()];
}

function throw_one()
{
    throw new \RuntimeException();
}

function descend($depth)
{
    return $depth ? descend($depth - 1) + 1 : probe();
}

// Its exits from compiled code, and its assignments, go through the JIT's stubs.
function shuffle_types()
{
    $values = [1, 2.5, 'three', [4], null, true];
    for ($turn = 0; $turn < 5000; $turn++) {
        $copy[$turn % 5] = $values[$turn * $turn % 6];
        $alias = &$copy[$turn % 3];
        $alias = $turn % 2 ? "item $turn" : $values[$turn % 6];
    }
}

$cart = new Cart();
$cart->price();
// PHP 7.4 keeps the method's own name, and works out the alias only for a stack trace.
PHP_VERSION_ID < 80000 ? $cart->discount() : $cart->rebate();
Cart::größe();
$cart->missing();
$cart->colour;
call_user_func_array([$cart, 'absent'], []);
array_map('array_map', [fn () => probe()], [[1]]);
(new class {
    public function __invoke()
    {
        probe();
    }
})();

foreach (innermost() as $_);
$generator = outermost();
$generator->current();
$generator->next();
$generator->send(1);

include __DIR__ . '/included.php';
require __DIR__ . '/included.php';
eval('probe();');
spl_autoload_register(fn ($class) => probe());
// From 8.4 this function gets no frame.
\class_exists('Missing');

try {
    fail();
} catch (\RuntimeException $_) {
    probe();
}
// The callback's call of the eval loop is ending while this destructor runs.
array_map(function () {
    $receipt = new Receipt();
    return is_object($receipt);
}, [1]);

descend(300);
probe('Shop\shuffle_types', 300);
$text = str_repeat('order 1234 of customer abc costs 56; ', 200);
probe(fn () => preg_match_all('/(\w+) \d+ of \w+ (?:abd|a[b-d]+) \w+ (\d+)!/', $text . '!'));

if (PHP_VERSION_ID >= 80100) {
    $fiber = new \Fiber(function () {
        probe();
        \Fiber::suspend();
        (new \Fiber(fn () => array_map(fn () => probe(), [1])))->start();
    });
    $fiber->start();
    $fiber->resume();
}
register_shutdown_function(fn () => probe());
