# `make survey`, and the programs that it runs. The Makefile includes this.

.PHONY: survey

# make survey ARGS="nginx redis"
survey: build rig $(patsubst %,$(RIG)/%/.done,survey-debian survey-conda survey-npm openjdk-21 ocaml)
	cargo run --locked -p stacktap-integration --bin survey -- $(ARGS)

$(RIG)/survey-debian/.done: | test-tools
	scripts/unpack-debian bookworm $(@D) nginx haproxy liblua5.3-0 libopentracing-c-wrapper0 libopentracing1 \
		mariadb-server-core mariadb-client-core libdaxctl1 libedit2 libkmod2 libmariadb3 libncurses6 libndctl6 libnuma1 libpmem1 \
		liburing2 ruby-sinatra ruby-mustermann ruby-rack-protection ruby-ruby2-keywords ruby-tilt
	touch $@

$(RIG)/survey-conda/.done: | test-tools
	rm -rf $(@D)
	$(CONDA) $(@D) postgresql ffmpeg meilisearch zstd python=3.12 pip
	$(@D)/bin/pip install --quiet --root-user-action=ignore django gunicorn fastapi uvicorn uvloop 'sqlalchemy[asyncio]' \
		aiosqlite numpy
	touch $@

$(RIG)/survey-npm/.done: $(RIG)/nodejs-24/.done
	PATH=$(<D)/bin:$$PATH npm install --silent --ignore-scripts --prefix $(@D) express
	touch $@
