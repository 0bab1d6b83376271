import java.util.Map;
import java.util.Properties;
import org.apache.kafka.common.serialization.Serdes;
import org.apache.kafka.streams.KafkaStreams;
import org.apache.kafka.streams.KeyValue;
import org.apache.kafka.streams.StreamsBuilder;
import org.apache.kafka.streams.kstream.Grouped;
import org.apache.kafka.streams.kstream.KStream;
import org.apache.kafka.streams.kstream.KTable;
import org.apache.kafka.streams.processor.api.ContextualFixedKeyProcessor;
import org.apache.kafka.streams.processor.api.FixedKeyProcessorContext;
import org.apache.kafka.streams.processor.api.FixedKeyRecord;
import org.apache.kafka.streams.state.KeyValueStore;
import org.apache.kafka.streams.state.Stores;

/** The click job on Kafka Streams, exactly once: one processor with cached RocksDB stores, and then the DSL. */
public class StreamsClicks {
    /** A tally is one long: gross in its upper half, and valid in its lower. */
    static final long ONE_GROSS = 1L << 32;

    enum Verdict { VALID, OFFENCE, INVALID }

    record Screened(Click click, Verdict verdict) {}

    static class Screen extends ContextualFixedKeyProcessor<String, String, Screened> {
        private final int threshold;
        private KeyValueStore<String, Integer> bannedOn;
        private KeyValueStore<String, Integer> userAds;

        Screen(int threshold) {
            this.threshold = threshold;
        }

        @Override
        public void init(FixedKeyProcessorContext<String, Screened> context) {
            super.init(context);
            bannedOn = context.getStateStore("banned-on");
            userAds = context.getStateStore("user-ads");
        }

        @Override
        public void process(FixedKeyRecord<String, String> line) {
            Click click = Click.of(line.value());
            context().forward(line.withValue(new Screened(click, judge(click))));
        }

        private Verdict judge(Click click) {
            if (bannedOn.get(click.user()) != null) {
                return Verdict.INVALID;
            }
            String pair = click.user() + "," + click.dayAd();
            Integer earlier = userAds.get(pair);
            int clicks = 1 + (earlier == null ? 0 : earlier);
            if (clicks > threshold) {
                bannedOn.put(click.user(), click.day());
                return Verdict.OFFENCE;
            }
            userAds.put(pair, clicks);
            return Verdict.VALID;
        }
    }

    public static void main(String[] arguments) {
        Run run = Run.fromEnvironment();
        Properties settings = settings(run);
        new KafkaStreams(describe(run).build(settings), settings).start();
    }

    private static StreamsBuilder describe(Run run) {
        StreamsBuilder streams = new StreamsBuilder();
        String[] stores = {"banned-on", "user-ads"};
        for (String name : stores) {
            streams.addStateStore(Stores
                .keyValueStoreBuilder(Stores.persistentKeyValueStore(name), Serdes.String(), Serdes.Integer())
                .withCachingEnabled());
        }
        KStream<String, Screened> screened = streams.<String, String>stream(run.input())
            .selectKey((key, line) -> Click.userOf(line))
            .repartition()
            .processValues(() -> new Screen(run.threshold()), stores);

        screened.filter((user, one) -> one.verdict() == Verdict.OFFENCE)
            .mapValues(one -> Integer.toString(one.click().day()))
            .to(run.topic("bans"));

        screened.filter((user, one) -> one.verdict() == Verdict.VALID)
            .map((user, one) -> KeyValue.pair(one.click().adMinute(), ""))
            .groupByKey()
            .count()
            .toStream()
            .mapValues(clicks -> Long.toString(clicks))
            .to(run.topic("minutes"));

        Grouped<String, Long> longs = Grouped.with(Serdes.String(), Serdes.Long());
        KTable<String, Long> tallies = screened
            .map((user, one) -> KeyValue.pair(
                one.click().dayProvinceCityAd(), ONE_GROSS + (one.verdict() == Verdict.VALID ? 1 : 0)))
            .groupByKey(longs)
            .reduce(Long::sum);
        tallies.toStream()
            .mapValues(tally -> "[" + tally / ONE_GROSS + "," + tally % ONE_GROSS + "]")
            .to(run.topic("counts"));

        // From the table, whose cache has already merged many clicks into one update.
        tallies.groupBy((key, tally) -> KeyValue.pair(dropCity(key), tally % ONE_GROSS), longs)
            .reduce(Long::sum, (sum, replaced) -> sum - replaced)
            .toStream()
            .map((key, valid) -> KeyValue.pair(Podium.place(key), Podium.of(key, valid)))
            .groupByKey()
            .reduce(Podium::merge)
            .toStream()
            .to(run.topic("top"));
        return streams;
    }

    private static String dropCity(String dayProvinceCityAd) {
        String[] parts = dayProvinceCityAd.split(",");
        return parts[0] + "," + parts[1] + "," + parts[3];
    }

    private static Properties settings(Run run) {
        Properties settings = new Properties();
        settings.putAll(Map.of(
            "application.id", run.id(),
            "bootstrap.servers", run.kafka(),
            "state.dir", run.folder(),
            "default.key.serde", Serdes.StringSerde.class,
            "default.value.serde", Serdes.StringSerde.class,
            "processing.guarantee", "exactly_once_v2",
            "commit.interval.ms", run.pace()));
        settings.putAll(Map.of(
            "num.stream.threads", Run.CORES,
            "statestore.cache.max.bytes", 256 * 1024 * 1024,
            "topology.optimization", "all",
            "buffered.records.per.partition", Run.POLL_RECORDS,
            "consumer.max.poll.records", Run.POLL_RECORDS,
            "producer.batch.size", Run.PRODUCER_BATCH_BYTES,
            "producer.transaction.timeout.ms", 60_000));
        return settings;
    }
}
