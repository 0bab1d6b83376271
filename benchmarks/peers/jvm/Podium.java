import java.util.ArrayList;
import java.util.Comparator;
import java.util.List;
import java.util.stream.Collectors;

/** The three best ads of a day and province, held as the JSON that is published: [["7",12],["1",9]]. */
final class Podium {
    private record Step(String ad, long clicks) {}

    private Podium() {}

    /** The day and province of a "day,province,ad" key. */
    static String place(String key) {
        return key.substring(0, key.lastIndexOf(','));
    }

    /** A podium with only the ad of such a key. */
    static String of(String key, long clicks) {
        return write(List.of(new Step(key.substring(key.lastIndexOf(',') + 1), clicks)));
    }

    /** No click is taken back, so an ad can enter only when its own total changes, and the higher is the newer. */
    static String merge(String first, String second) {
        List<Step> steps = read(first);
        steps.addAll(read(second));
        steps.sort(Comparator.comparingLong(Step::clicks).reversed());
        List<Step> best = new ArrayList<>();
        for (Step step : steps) {
            if (best.size() < 3 && best.stream().noneMatch(other -> other.ad().equals(step.ad()))) {
                best.add(step);
            }
        }
        return write(best);
    }

    private static List<Step> read(String json) {
        List<Step> steps = new ArrayList<>();
        String[] parts = json.split("\"");
        for (int i = 1; i < parts.length; i += 2) {
            String after = parts[i + 1];
            steps.add(new Step(parts[i], Long.parseLong(after, 1, after.indexOf(']'), 10)));
        }
        return steps;
    }

    private static String write(List<Step> steps) {
        return steps.stream().map(step -> "[\"" + step.ad() + "\"," + step.clicks() + "]")
            .collect(Collectors.joining(",", "[", "]"));
    }
}
