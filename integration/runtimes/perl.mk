# What the tests, the fixtures and the survey of Perl need. `make test` uses the system's own Perl.

test-all: $(patsubst %,$(RIG)/perl-%/.done,5.26 5.30 5.32 5.44 bullseye trixie unthreaded) $(RIG)/exiftool/.done
survey: $(RIG)/exiftool/.done
fixture: $(patsubst %,$(RIG)/%/.done,$(filter perl-%,$(NAME:perl-5.36=)))
all-guests: $(RIG)/arm64-perl/.done

$(RIG)/perl-5.%/.done: | test-tools
	rm -rf $(@D)
	$(CONDA) $(@D) perl=5.$*
	touch $@

# Debian's are stripped, and have the interpreter in the program.
$(RIG)/perl-bullseye/.done: PERL_RELEASE := 5.32
$(RIG)/perl-trixie/.done: PERL_RELEASE := 5.40
$(RIG)/perl-bullseye/.done $(RIG)/perl-trixie/.done: $(RIG)/perl-%/.done: | test-tools
	rm -rf $(@D)
	scripts/unpack-debian $* $(@D) perl-base libperl$(PERL_RELEASE) perl-modules-$(PERL_RELEASE) libc6
	touch $@

# No registry has a Perl without threads, so this is built from Debian's source.
$(RIG)/perl-unthreaded/.done: | test-tools
	rm -rf $(@D)
	scripts/unpack-debian --source trixie $(@D)/source perl
	cd $(@D)/source && ./Configure -des -Doptimize=-O0 -Dldflags=-Wl,-E >/dev/null 2>&1 && MAKEFLAGS= make -s miniperl >/dev/null
	install -D -s $(@D)/source/miniperl $(@D)/bin/perl
	$(@D)/bin/perl -e 'printf "perl\t%vd\t/bin/perl\n", $$^V' >$(@D)/.packages
	rm -rf $(@D)/source
	touch $@

$(RIG)/exiftool/.done: | test-tools
	scripts/unpack-debian bookworm $(@D) libimage-exiftool-perl
	touch $@

# It is laid over the root of an arm64 guest.
$(RIG)/arm64-perl/.done: | test-tools
	rm -rf $(@D)
	scripts/unpack-debian --arch arm64 trixie $(@D) perl-base libperl5.40 perl-modules-5.40
	touch $@
