<?php
// Each request compiles code of its own, which takes the addresses that the last one's had. Name, file and line go together.

require __DIR__ . '/oracle.php';

$number = (int) $_GET['number'];
$job = sprintf('job_%06d', $number);
$file = "{$_GET['folder']}/$job.php";
if (!file_exists($file)) {
    $gap = str_repeat("\n", $number % 7);
    file_put_contents($file, "<?php class C$job { static function $job() {{$gap} probe(null, 10); } }");
}
require $file;
["C$job", $job]();
