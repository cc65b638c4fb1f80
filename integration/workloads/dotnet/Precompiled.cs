// Calls through FSharp.Core, which the SDK has as ReadyToRun code with its PDB embedded.
using System;
using Microsoft.FSharp.Collections;
using Microsoft.FSharp.Core;

Console.WriteLine("ready");
Console.ReadLine();
StringModule.Exists(FuncConvert.FromFunc((char _) => Oracle.Probe() > 0), "a");
StringModule.Map(FuncConvert.FromFunc((char _) => (char)Oracle.Probe()), "a");
StringModule.Initialize(1, FuncConvert.FromFunc((int _) => $"{Oracle.Probe()}"));
ArrayModule.Iterate(FuncConvert.FromAction((string _) => Oracle.Probe()), ["a"]);
ListModule.Map(FuncConvert.FromFunc((string _) => $"{Oracle.Probe()}"), ListModule.OfArray(["a", "b"]));
Console.WriteLine("<done>");
Console.ReadLine();
