# 40 forked workers share 2,000 subs, in chains of 200 calls. Then each creates code of its own.
BEGIN { require(__FILE__ =~ s{[^/]*$}{oracle.pl}r) }

my ($workers, $subs, $depth) = (40, 2000, 200);
for my $number (0 .. $subs - 1) {
    my $call = ($number + 1) % $depth ? 'step_' . ($number + 1) : 'count';
    my ($file, $line) = (int($number / $depth), $number % $depth + 1);
    eval qq{#line $line "app_$file"\nsub step_$number { $call() } 1} or die $@;
}

for my $worker (10 .. 9 + $workers) {
    next if fork // die "cannot fork: $!";
    $0 = "job$worker";
    burn(30, sub { &{ 'step_' . $depth * $_ }() for 0 .. $subs / $depth - 1 });
    my $own = eval qq{#line $worker "own"\nsub work$worker { burn(20) } \\&work$worker} or die $@;
    print 'address ', 0 + $own, "\n";
    $own->();
    exit;
}
1 while wait > 0;
