// bundle HOST FRAMEWORK PROGRAMS OUTPUT: puts the runtime and `embedded.dll` in one file, as `dotnet publish` can.
using System;
using System.IO;
using System.Linq;
using System.Runtime.InteropServices;
using System.Text.Json.Nodes;
using Microsoft.NET.HostModel.AppHost;
using Microsoft.NET.HostModel.Bundle;

var parts = Directory.CreateDirectory(Path.Join(args[3], "parts")).FullName;
HostWriter.CreateAppHost(args[0], Path.Join(parts, "embedded"), "embedded.dll");

var dependencies = JsonNode.Parse(File.ReadAllText(Path.Join(args[1], "Microsoft.NETCore.App.deps.json")));
var package = dependencies["targets"][(string)dependencies["runtimeTarget"]["name"]].AsObject().Single().Value.AsObject();
string[] own = ["embedded.dll", "library.dll"];
foreach (var name in own) package["runtime"][name] = new JsonObject();
package.Remove("native");
File.WriteAllText(Path.Join(parts, "embedded.deps.json"), dependencies.ToJsonString());
File.WriteAllText(Path.Join(parts, "embedded.runtimeconfig.json"),
    """{"runtimeOptions": {"configProperties": {"System.Globalization.Invariant": true}}}""");

var files = Directory.GetFiles(parts).Concat(Directory.GetFiles(args[1], "*.dll")).Concat(own.Select(name => Path.Join(args[2], name)));
new Bundler("embedded", args[3], BundleOptions.None, OSPlatform.Linux, Architecture.X64, Environment.Version)
    .GenerateBundle([.. files.Select(path => new FileSpec(path, Path.GetFileName(path)))]);
Directory.Delete(parts, true);
