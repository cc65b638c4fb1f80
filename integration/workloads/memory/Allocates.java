import java.util.ArrayList;
import java.util.List;

public class Allocates {
    static final List<byte[]> cache = new ArrayList<>();
    static volatile byte[] seen;

    static void leak() {
        for (int count = 0; count < 200_000; count++) cache.add(new byte[1000 - 16]);
    }

    static void churn() {
        for (int count = 0; count < 2_000_000; count++) seen = new byte[1000 - 16];
    }

    public static void main(String[] arguments) {
        while (arguments.length > 0) {
            for (int count = 0; count < 200_000; count++) seen = new byte[16 + count % 128];
            System.out.print('.');
        }
        leak();
        churn();
    }
}
