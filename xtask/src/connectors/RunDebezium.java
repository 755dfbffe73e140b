import io.debezium.engine.ChangeEvent;
import io.debezium.engine.DebeziumEngine;
import io.debezium.engine.format.Json;
import java.io.ObjectInputStream;
import java.io.PrintStream;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Map;
import java.util.Objects;
import java.util.Properties;

/** `run SETTINGS` prints each record's topic, key and value. `offset FILE` prints the offset that a run stored. */
public final class RunDebezium {
    private static final PrintStream OUT = new PrintStream(System.out, true, StandardCharsets.UTF_8);

    private RunDebezium() {}

    public static void main(String[] arguments) throws Exception {
        Path file = Path.of(arguments[1]);
        if (arguments[0].equals("run")) {
            run(file);
        } else {
            printOffset(file);
        }
    }

    private static void run(Path settings) throws Exception {
        Properties properties = new Properties();
        try (var reader = Files.newBufferedReader(settings)) {
            properties.load(reader);
        }
        try (var engine = DebeziumEngine.create(Json.class).using(properties).notifying(RunDebezium::print).build()) {
            engine.run();
        }
    }

    private static void print(ChangeEvent<String, String> record) {
        OUT.println(record.destination() + "\t" + record.key() + "\t" + Objects.toString(record.value(), ""));
    }

    private static void printOffset(Path offsets) throws Exception {
        try (var stored = new ObjectInputStream(Files.newInputStream(offsets))) {
            for (Object offset : ((Map<?, ?>) stored.readObject()).values()) {
                OUT.println(new String((byte[]) offset, StandardCharsets.UTF_8));
            }
        }
    }
}
