/** One input line, and the keys that it is counted under. A day and a minute count from the epoch. */
record Click(long time, String province, String city, String user, String ad) {
    static Click of(String line) {
        String[] cells = line.split(",");
        return new Click(Long.parseLong(cells[0]), cells[1], cells[2], cells[3], cells[4]);
    }

    /** For the shuffle, which needs no other field. */
    static String userOf(String line) {
        int end = line.lastIndexOf(',');
        return line.substring(line.lastIndexOf(',', end - 1) + 1, end);
    }

    long minute() {
        return time / 60_000;
    }

    int day() {
        return (int) (minute() / 1440);
    }

    String dayAd() {
        return day() + "," + ad;
    }

    String dayProvinceAd() {
        return day() + "," + province + "," + ad;
    }

    String dayProvinceCityAd() {
        return day() + "," + province + "," + city + "," + ad;
    }

    String adMinute() {
        return ad + "," + minute();
    }
}
