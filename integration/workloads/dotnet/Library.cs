using System;
using System.Runtime.CompilerServices;

namespace Shop;

/// An assembly with its PDB embedded.
public static class Library
{
    [MethodImpl(MethodImplOptions.NoInlining)]
    public static int Apply(Func<int> function)
    {
        int result = function();
        return result + 1;
    }

    /// `Reuse` loads copies of it under other numbers.
    public static int work000(Func<long, int> spin) => spin(3_000_000) + 1;
}
