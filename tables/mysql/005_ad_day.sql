CREATE TABLE ad_day (
    `date` DATE NOT NULL,
    gross BIGINT NOT NULL,
    valid BIGINT NOT NULL,
    invalid BIGINT NOT NULL,
    `final` BOOLEAN NOT NULL,
    PRIMARY KEY (`date`)
) $options COMMENT='adflow 005'
