# Code that is freed at once, so that the next takes its addresses. Package, name, file and line go together.

my %uses;
for my $number (1 .. 300) {
    my ($name, $gap) = (sprintf('%06d', $number), "\n" x ($number % 7));
    # A sample is judged by the name that its thread has meanwhile.
    $0 = "job$number";
    my $work = eval qq{#line 1 "file$name"\npackage Job$name;
        sub work$name { if (\@_) { $gap\$_[0] += main::count() } return } \\&work$name} or die $@;
    $work->(my $sum) for 1 .. 10;
    # A value begins with the address of its body.
    $uses{ unpack 'P8', pack 'Q', 0 + $work }++;
    undef &$work;
    undef $work;
    undef %{"Job${name}::"};
    delete $::{"Job${name}::"};
}
print 'addresses ', scalar(keys %uses), "\n";

sub count {
    my $turn = 0;
    $turn++ while $turn < 20_000;
}
