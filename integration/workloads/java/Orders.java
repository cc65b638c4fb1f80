import java.io.IOException;
import java.util.ArrayList;
import java.util.Comparator;
import java.util.List;
import java.util.Map;
import java.util.regex.Pattern;
import java.util.stream.Collectors;

/** Parses, groups and ranks orders for so many milliseconds, as a service would, with the JDK's libraries. */
public final class Orders {
    private static final Pattern ORDER = Pattern.compile("order (\\d+) of (\\w+) costs (\\d+)");

    private Orders() {}

    private static List<String> receive(int round) {
        List<String> lines = new ArrayList<>();
        for (int number = 0; number < 2000; number++) {
            lines.add(String.format("order %d of c%x costs %d", number, (number * 31 + round) % 211, number % 97));
        }
        return lines;
    }

    private static String rank(List<String> lines) {
        Map<String, Integer> totals = lines.stream().map(ORDER::matcher).filter(order -> order.matches())
            .collect(Collectors.groupingBy(order -> order.group(2), Collectors.summingInt(order -> Integer.parseInt(order.group(3)))));
        return totals.keySet().stream().sorted(Comparator.comparing(totals::get)).collect(Collectors.joining(","));
    }

    private static void meetTest(String word) throws IOException {
        System.out.println(word);
        System.in.read();
    }

    public static void main(String[] arguments) throws IOException {
        meetTest("ready");
        long end = System.currentTimeMillis() + Long.parseLong(arguments[0]);
        for (int round = 0; System.currentTimeMillis() < end; round++) {
            rank(receive(round));
        }
        meetTest("done");
    }
}
