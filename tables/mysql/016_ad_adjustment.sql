CREATE TABLE ad_adjustment (
    number INT NOT NULL,
    `date` DATE NOT NULL,
    line INT NOT NULL,
    ad_id VARCHAR(255) NOT NULL,
    advertiser VARCHAR(255) NOT NULL,
    campaign VARCHAR(255),
    name VARCHAR(255),
    clicks BIGINT NOT NULL,
    amount DECIMAL(30, 6) NOT NULL,
    kind VARCHAR(16) NOT NULL,
    made_utc DATETIME NOT NULL,
    actor VARCHAR(255),
    reason TEXT NOT NULL,
    PRIMARY KEY (number, `date`, line),
    KEY by_date (`date`, ad_id)
) $options COMMENT='adflow 016'
