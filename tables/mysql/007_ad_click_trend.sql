-- The date, hour and minute are local. A local hour can repeat, so the key has the minute in UTC.
CREATE TABLE ad_click_trend (
    `date` DATE NOT NULL,
    `hour` TINYINT NOT NULL,
    `minute` TINYINT NOT NULL,
    ad_id VARCHAR(255) NOT NULL,
    click_count BIGINT NOT NULL,
    utc_minute DATETIME NOT NULL,
    PRIMARY KEY (`date`, ad_id, utc_minute)
) $options COMMENT='adflow 007'
