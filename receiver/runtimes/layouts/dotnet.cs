// Prints the layout of the .NET that runs it. It seeks what reflection knows in the runtime's own structs.
using System;
using System.Collections.Generic;
using System.IO;
using System.Linq;
using System.Reflection;
using System.Reflection.Emit;
using System.Runtime.InteropServices;
using System.Text;

static class Layout
{
    const BindingFlags Hidden = BindingFlags.NonPublic | BindingFlags.Instance | BindingFlags.Static;
    static readonly Microsoft.Win32.SafeHandles.SafeFileHandle Memory = File.OpenHandle("/proc/self/mem");

    static byte[] Bytes(long address, int count)
    {
        var bytes = new byte[count];
        try { RandomAccess.Read(Memory, bytes, address); } catch (Exception) { }
        return bytes;
    }

    static long Word(long address) => address is > 0xffff and < 1L << 47 ? BitConverter.ToInt64(Bytes(address, 8)) : 0;
    static int Half(long address) => (int)Word(address);
    static IEnumerable<int> Offsets(int end) => Enumerable.Range(0, end / 8).Select(index => 8 * index);
    static long Follow(long start, IEnumerable<int> path) => path.Aggregate(start, (at, offset) => Word(at + offset));

    static int Seek(string name, int end, Func<int, bool> fits) =>
        Offsets(end).Where(fits).Cast<int?>().FirstOrDefault() ?? throw new Exception($"{name} was not found");

    static void Require(string what, bool holds) => Seek(what, 8, _ => holds);

    // The shortest chain of pointers that fits. Two are the same if they end alike, from `start` and from `other`.
    static int[] SeekPath(string name, Func<int[], bool> fits, long start, long other = 0)
    {
        var (paths, seen) = (new Queue<int[]>([[]]), new HashSet<(long, long)>());
        while (paths.TryDequeue(out var path) && path.Length < 4)
        {
            foreach (var longer in Offsets(path.Length == 0 ? 2048 : 512).Select(offset => path.Append(offset).ToArray()))
            {
                var end = Follow(start, longer);
                if (Word(end) == 0) continue;
                if (fits(longer)) return longer;
                if (seen.Add((end, Follow(other, longer)))) paths.Enqueue(longer);
            }
        }
        throw new Exception($"{name} was not found");
    }

    static long ModuleOf(Type type) => (nint)type.Module.GetType().GetField("m_pData", Hidden)!.GetValue(type.Module)!;

    static long SectionOf(long address)
    {
        var library = NativeLibrary.Load(Path.Join(RuntimeEnvironment.GetRuntimeDirectory(), "libcoreclr.so"));
        var entry = Word(NativeLibrary.GetExport(library, "g_dacTable"));
        for (var shift = 49; shift >= 17; shift -= 8) entry = Word(entry + 8 * (address >> shift & 255)) & ~1;
        while (entry != 0 && !(Word(entry + 8) <= address && address < Word(entry + 16))) entry = Word(entry) & ~1;
        return Word(entry + 24);
    }

    // A ReadyToRun file is mapped as it is, and then privately as an image.
    static long ImageOf(Type type) => File.ReadLines("/proc/self/maps")
        .Where(line => line.EndsWith(type.Assembly.Location) && line.Split(' ')[2] == "00000000")
        .OrderBy(line => line.Split(' ')[1]).Select(line => Convert.ToInt64(line.Split('-')[0], 16)).First();

    static Type Emit(AssemblyBuilderAccess access) => AssemblyBuilder.DefineDynamicAssembly(new("Emitted"), access)
        .DefineDynamicModule("Emitted").DefineType("Landmark").CreateType();

    static void Main()
    {
        var (core, own, image) = (ModuleOf(typeof(object)), ModuleOf(typeof(Layout)), ImageOf(typeof(object)));
        var section = SectionOf(image);
        Require("the range section", Word(section) == image && Word(section + 32) == core);
        Require("the module of a method table", Word(typeof(Layout).TypeHandle.Value + 24) == own);

        var method = typeof(string).GetMethod("Trim", [])!;
        Require("the token of a method", typeof(Convert).GetMethods().Where(each => each.IsStatic).Append(method).All(each =>
        {
            long handle = each.MethodHandle.Value, chunk = handle - 24 - 8 * Bytes(handle + 2, 1)[0];
            return ((Half(chunk + 18) & 0xfff) << 12 | Half(handle) & 0xfff) == (each.MetadataToken & 0xffffff);
        }));

        // The table of a ReadyToRun image's functions is its section 102.
        var headers = image + Half(image + 60);
        var native = image + Half(image + Half(headers + 248) + 64);
        var table = native + 16 + 12 * Enumerable.Range(0, Half(native + 12)).First(index => Half(native + 16 + 12 * index) == 102);
        bool HasFunctions(long at) => Word(at) == image + Half(table + 4) && Half(at + 8) == Half(table + 8) / 12;
        var readyToRun = Seek("ReadyToRunInfo", 2048, offset => Offsets(256).Any(inner => HasFunctions(Word(core + offset) + inner)));
        var info = Word(core + readyToRun);
        var entryPoints = Seek("the map of entry points", 1024, offset =>
        {
            var (buckets, count) = (Word(info + offset), Word(Word(info + offset)));
            var keys = Enumerable.Range(1, count is > 20 and < 1 << 16 ? (int)count : 0).Select(index => Word(buckets + 64 * index));
            return keys.Any(key => key != 0) && keys.All(key => key == 0 || SectionOf(key) == section);
        });

        var collectible = Enumerable.Range(0, 4).Select(_ => Emit(AssemblyBuilderAccess.RunAndCollect)).ToArray();
        var modules = collectible.Select(ModuleOf).ToArray();
        bool Counts(int allocator, int number) => Word(core + allocator) == Word(own + allocator) && modules
            .Select((module, index) => Follow(module, [allocator, number]) - index).Distinct().SequenceEqual([Follow(core, [allocator, number]) + 1]);
        var allocator = Seek("LoaderAllocator", 1024, offset => Word(Word(core + offset)) != 0 && Offsets(4096).Any(inner => Counts(offset, inner)));

        var emitted = ModuleOf(Emit(AssemblyBuilderAccess.Run));
        bool IsMetadata(long at) => Half(at) == 0x424a5342 && Encoding.Latin1.GetString(Bytes(at, 512)).Contains("Landmark");
        var metadata = SeekPath("DynamicMetadata", path => IsMetadata(Follow(emitted, path)) || IsMetadata(Follow(emitted, path) + 4), emitted);
        var imagePath = SeekPath("the image", path => Follow(core, path) == image && Follow(own, path) == ImageOf(typeof(Layout)), core, own);

        var dynamic = new DynamicMethod("Landmark", null, null);
        dynamic.GetILGenerator().Emit(OpCodes.Ret);
        long handle = ((RuntimeMethodHandle)typeof(DynamicMethod).GetMethod("GetMethodDescriptor", Hidden)!.Invoke(dynamic, null)!).Value;
        var name = Seek("MethodName", 64, offset => Word(Word(handle + offset)) == BitConverter.ToInt64("Landmark"u8));

        Console.WriteLine($$"""
            {"major": {{Environment.Version.Major}}, "walk": {"module_allocator": {{allocator}}, "module_ready_to_run": {{readyToRun}},
            "allocator_number": {{Seek("the allocator's number", 4096, offset => Counts(allocator, offset))}},
            "image_functions": {{Seek("RuntimeFunctions", 256, offset => HasFunctions(info + offset))}}, "method_name": {{name}}},
            "image_composite": {{Seek("CompositeInfo", 256, offset => Word(info + offset) == info)}}, "image_entry_points": {{entryPoints}},
            "module_image": [{{string.Join(", ", imagePath)}}], "module_metadata": [{{string.Join(", ", metadata)}}],
            "metadata_data": {{(IsMetadata(Follow(emitted, metadata)) ? 0 : 4)}}}
            """.ReplaceLineEndings(" "));
        GC.KeepAlive((collectible, dynamic));
    }
}
