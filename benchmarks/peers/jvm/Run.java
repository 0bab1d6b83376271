import java.io.Serializable;

/** What the benchmark tells the job. */
record Run(String kafka, String input, String id, String folder, int threshold) implements Serializable {
    static final int CORES = Runtime.getRuntime().availableProcessors();
    static final String PRODUCER_BATCH_BYTES = "262144";
    static final String POLL_RECORDS = "10000";

    static Run fromEnvironment() {
        return new Run(variable("KAFKA"), variable("INPUT"), variable("ID"), variable("FOLDER"),
            Integer.parseInt(variable("THRESHOLD")));
    }

    /** The topic of bans, counts, minutes or top. */
    String topic(String kind) {
        return id + "-" + kind;
    }

    /** Whether to apply the repeat rule and the burst rule. */
    boolean withRules() {
        return !variable("RULES").isEmpty();
    }

    private static String variable(String name) {
        return System.getenv("PEER_" + name);
    }
}
