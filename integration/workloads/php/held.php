<?php
// Holds a program back until a line comes in.

echo "ready\n";
fgets(fopen('php://stdin', 'r'));
