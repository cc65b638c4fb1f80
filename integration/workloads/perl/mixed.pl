# Perl and C call each other. Each scene ends in a sub of its own, which spends its time in the kernel.
BEGIN { require(__FILE__ =~ s{[^/]*$}{oracle.pl}r) }
require DynaLoader;

my $library = DynaLoader::dl_load_file('./relay.so') or die DynaLoader::dl_error();
DynaLoader::dl_install_xsub("Relay::$_", DynaLoader::dl_find_symbol($library, "relay_$_"))
    for qw(call trap evaluate repeat);
open my $random, '<', '/dev/urandom' or die;

sub draw { probe(undef, sub { sysread $random, my $bytes, 1 << 18 }) }
eval "sub $_ { draw() }" for qw(called trapped evaluated compiled repeated through_xs repeated_through_xs
    after_eval sorted sorted_in_c deferred destroyed);

sub outer { Relay::call(\&inner) }
sub inner { Relay::trap(\&trapped) }
sub catching { eval { die }; Relay::call(\&after_eval) }
sub comparing { Relay::call(\&sorted) }
sub deferring { Relay::call(\&deferred) }
sub failing { Relay::call(sub { die }) }
sub Guard::DESTROY { destroyed() }

Relay::call(\&called);
outer();
Relay::evaluate('evaluated()');
Relay::evaluate('BEGIN { compiled() }');
Relay::repeat(sub { repeated() });
Relay::call(\&Relay::call, \&Relay::call, \&through_xs);
Relay::call(\&Relay::repeat, sub { repeated_through_xs() });
Relay::call(\&catching);
my @sorted = sort { comparing() } 1, 2;
@sorted = sort { Relay::call(\&sorted_in_c); } 1, 2;
eval 'use feature "defer"; no warnings; { defer { deferring() } } 1' or deferring();
eval { my $guard = bless {}, 'Guard'; failing() };
