# Does little but enter and leave code in each way. Every sub has a file of its own, named after it.
BEGIN { require(__FILE__ =~ s{[^/]*$}{oracle.pl}r) }
use List::Util 'first';

my %bodies = (
    leaf      => '1',
    returning => 'for (1) { return leaf() }',
    jumping   => 'goto &leaf',
    trapping  => 'eval { leaf() }; 1',
    sorting   => 'my @sorted = sort comparing 1 .. 3',
    comparing => 'leaf(); 0',
    seeking   => '&first(\&comparing, 1 .. 3)',
    FETCH     => 'leaf()',
    TIESCALAR => 'bless []',
    DESTROY   => 'leaf()',
    magical   => 'tie my $tied, "main"; my $fetched = $tied',
    all       => 'returning(); jumping(); trapping(); sorting(); seeking(); magical()',
);
eval qq{#line 1 "$_"\nsub $_ { $bodies{$_} } 1} or die $@ for keys %bodies;
burn($ARGV[0], sub { all() for 1 .. 100 });
