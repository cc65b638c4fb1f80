# The ways in which Perl code comes to run. A Perl that cannot load modules leaves out those that need one.
use v5.10;
my $folder;
BEGIN { $folder = __FILE__ =~ s{[^/]*$}{}r; require "${folder}oracle.pl" }
# What `use utf8` does.
BEGIN { $^H |= 0x800000 }

BEGIN { probe() }
END { probe() }

package Shop::Cart {
    sub new { bless {}, shift }

    sub price {
        my ($self, $kind) = @_;
        if ($kind == 1) {
            ::probe();
        }
        elsif ($kind == 2) {

            my_total(::probe());
        }
        else {
            ::probe();
        }
        return;
    }

    sub my_total { }
    sub größe { ::probe() }
    sub 価格 { ::probe() }
    sub AUTOLOAD { ::probe() }
    sub DESTROY { ::probe() if $_[0]{is_watched} }
    sub TIESCALAR { bless {}, shift }
    sub FETCH { eval { ::probe() }; ::after_eval() }
}

package Shop::Money {
    # What `use overload` does.
    *{'Shop::Money::(('} = *{'Shop::Money::()'} = sub { };
    *{'Shop::Money::(+'} = sub { ::probe() };
}

sub after_eval { probe() }
sub descend { $_[0] ? descend($_[0] - 1) : probe() }
sub by_price { probe() }
sub jump { goto &landing }
sub landing { probe() }
sub matching { 'a' =~ /a(?{ probe() })/ }

sub alternate {
    my $depth = shift or return probe();
    my @sorted = sort { alternate($depth - 1) } 1, 2;
    return 0;
}

my $cart = Shop::Cart->new;
$cart->price($_) for 1 .. 3;
$cart->größe;
$cart->価格;
$cart->missing;
*alias = \&landing;
alias();
jump();
sub { probe() }->();
my sub lexical { probe() }
lexical();
descend(600);

eval { probe() };
eval "\n\nprobe()";
eval qq{#line 70000 "/generated/far.pl"\nsub far { probe() }\nfar()};
require "${folder}loaded.pl";
for my $outer (1) { for my $inner (1) { { my $text = 'a'; $text =~ s/a/probe()/e } } }

my @sorted = sort { probe() } 1, 2;
@sorted = sort by_price 1, 2;
matching();
my $pattern = qr/a(?{ probe() })/;
'a' =~ $pattern;

# Each `sort` takes kilobytes of native stack, which are copied for as long as the agent lacks its rows.
alternate(8);

tie my $tied, 'Shop::Cart';
my $fetched = $tied;
my $sum = bless({}, 'Shop::Money') + 1;
{ my $watched = bless { is_watched => 1 }, 'Shop::Cart' }
{
    local $SIG{USR1} = sub { probe() };
    kill USR1 => $$;
    local $SIG{__WARN__} = sub { probe() };
    warn "late\n";
}

format RECEIPT =
@<<<
probe()
.
open RECEIPT, '>', '/dev/null';
select RECEIPT;
write;
select STDOUT;

exit if !defined &DynaLoader::boot_DynaLoader;

require List::Util;
&List::Util::first(sub { probe() }, 1);
&List::Util::reduce(sub { &List::Util::any(sub { probe() }, 1) }, 1, 2);

# Perl 5.40 crashes if it has a class by then.
require threads;
threads->create(sub { $cart->größe; probe(600) })->join;

eval <<'NEWER' or die $@ if $] >= 5.036;
use feature qw(try defer);
no warnings;
sub guarded { try { probe() } catch ($error) { } defer { probe() } }
guarded();
1;
NEWER

eval <<'NEWEST' or die $@ if $] >= 5.038;
use feature 'class';
no warnings;
class Shop::Order { ADJUST { ::probe() } method total { ::probe() } }
Shop::Order->new->total;
1;
NEWEST
