# What the tests, the fixtures and the survey of .NET need.

CSHARP := $(WORKLOADS)/dotnet
SHOP_SOURCES := $(patsubst %,$(CSHARP)/%.cs,Edges Oracle Program Reuse Scenes)

rig: $(RIG)/csharp-10/.done
test-all fixture: $(patsubst %,$(RIG)/csharp-%/.done,8 9 10)
test-all survey: $(RIG)/powershell/.done

# The newest also has the compiler for all.
$(RIG)/dotnet-10/.done: COMPILER := dotnet-sdk=10
$(patsubst %,$(RIG)/dotnet-%/.done,8 9 10): $(RIG)/dotnet-%/.done: | test-tools
	rm -rf $(@D)
	$(CONDA) $(@D) dotnet-runtime=$* dotnet-aspnetcore=$* $(COMPILER)
	touch $@

$(RIG)/powershell/.done: | test-tools
	rm -rf $(@D)
	$(CONDA) $(@D) powershell=7.6
	touch $@

$(RIG)/csharp-%/.done: CSC = scripts/compile-csharp $(RIG)/dotnet-10/lib/dotnet $(RIG)/dotnet-$*/lib/dotnet
$(RIG)/csharp-%/.done: PATHS = -pathmap:$(abspath $(CSHARP))=/opt/app,$(@D)=/opt/app
$(RIG)/csharp-%/.done: $(wildcard $(CSHARP)/*) $(RIG)/dotnet-%/.done $(RIG)/dotnet-10/.done
	$(CSC) $(@D)/library.dll $(PATHS) -debug:embedded -target:library $(CSHARP)/Library.cs
	$(CSC) $(@D)/shop.dll $(PATHS) -debug:portable -reference:$(@D)/library.dll $(SHOP_SOURCES)
	$(CSC) $(@D)/embedded.dll $(PATHS) -debug:embedded -reference:$(@D)/library.dll $(SHOP_SOURCES)
	FRAMEWORK=Microsoft.AspNetCore.App $(CSC) $(@D)/service.dll $(PATHS) -debug:portable $(CSHARP)/Service.cs
	gcc -O2 -fomit-frame-pointer -Wall -Werror -shared -fPIC -o $(@D)/librelay.so $(CSHARP)/relay.c
	touch $@
