<?php
// Runs at the top level of a file that another includes.

probe();
