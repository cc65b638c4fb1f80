# Burns CPU under a stack that it prints first, as `caller` sees it. It needs no module.
use v5.10;

# Only the first thread has a top level, and only until the program has ended.
sub has_top_level { ${^GLOBAL_PHASE} !~ /END|DESTRUCT/ && !($INC{'threads.pm'} && threads->tid) }

sub report {
    my (@frames, $place);
    for (my $level = 0; caller $level; $level++) {
        my ($file, $line, $is_required) = (caller $level)[1, 2, 7];
        # In place of a format's name, `caller` gives the format itself, which cannot be copied.
        my ($sub) = map { ref \$_ eq 'FORMAT' ? "main::$~" : $_ } (caller $level)[3];
        my $name = $is_required ? '(require)' : $sub;
        utf8::encode($name);
        unshift @frames, "$name\t$place" if $place;
        $place = "$file\t$line";
    }
    unshift @frames, "(top level)\t$place" if has_top_level();
    syswrite STDOUT, join("\t", 'stack', @frames) . "\n";
}

sub count {
    my $turn = 0;
    $turn++ while $turn < 20_000;
}

sub cpu_time { my ($user, $system) = times; $user + $system }

# The tests know it by its name alone, which only a lexical sub has.
my sub spin {
    my (undef, $milliseconds, $work) = @_;
    my $deadline = cpu_time() + $milliseconds / 1000;
    ($work // \&count)->() while cpu_time() < $deadline;
}

sub burn { spin(undef, @_) }

sub probe {
    spin(scalar report(), $_[0] // $ENV{PROBE_MILLISECONDS} // 60, $_[1]);
    return 0;
}

# Waits until a test has attached to it.
if ($ENV{HELD}) {
    syswrite STDOUT, "ready\n";
    sysread STDIN, my $line, 1;
}

1;
