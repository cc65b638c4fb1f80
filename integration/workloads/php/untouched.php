<?php
// Calls a function whose name lies on a page of opcache's memory that only the worker which compiled it has touched.

require __DIR__ . '/oracle.php';

$file = "{$_GET['folder']}/long_names.php";
if (!file_exists($file)) {
    [$first, $second] = [str_repeat('A', 1 << 18), str_repeat('B', 1 << 18)];
    file_put_contents($file, "<?php function $first() {} function $second() { spin(0, (int) \$_GET['number'], null); } $second();");
}
require $file;
