# Stays under one stack for ever. It spins, or with an argument it sleeps.
BEGIN { require(__FILE__ =~ s{[^/]*$}{oracle.pl}r) }
# What `use utf8` does.
BEGIN { $^H |= 0x800000 }

package Shop::Cart {
    sub TIESCALAR { bless {}, shift }
    sub FETCH { eval { größe() } }

    sub größe {
        my @sorted = sort { ::descend(2) } 1, 2;
    }
}

sub descend {
    my ($depth) = @_;
    if ($depth) {
        descend($depth - 1);
    }
    else {
        probe(1e12, @ARGV ? sub { syswrite STDOUT, "ready\n"; sleep 1e6 } : undef);
    }
    return 0;
}

syswrite STDOUT, "stacks\t1\n";
tie my $tied, 'Shop::Cart';
sub { my $fetched = $tied }->();
